"""`credal prepare` beside the bare tokenizer on the same cores, and its peak memory.

    python tools/benchmarks/prepare.py FILE --tokenizer DIR [--copies 1 10]

The bare rate is SentencePiece's batch encoder on text that is already in memory, writing nothing.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from credal_megatron.data.readers import Documents


def prepare(source: Path, copies: int, tokenizer: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        files = [shutil.copy(source, Path(folder) / f"{i}-{source.name}") for i in range(copies)]
        command = [sys.executable, "-m", "credal_megatron", "prepare", *files, "--out", f"{folder}/out", "--json"]
        made = json.loads(subprocess.run([*command, "--tokenizer", tokenizer], capture_output=True, check=True).stdout)
    return made["tokens"] / made["seconds"]


def bare(source: Path, tokenizer: Path) -> float:
    texts = list(Documents([str(source)], "text"))
    processor = SentencePieceProcessor(model_file=str(tokenizer / "tokenizer.model"))
    start, cores = time.perf_counter(), len(os.sched_getaffinity(0))
    tokens = sum(
        sum(map(len, processor.encode(texts[i : i + 1000], num_threads=cores))) for i in range(0, len(texts), 1000)
    )
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="a folder with a tokenizer.model")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    options = parser.parse_args()
    rates = []
    for copies in sorted(options.copies):
        rates.append(prepare(options.source, copies, options.tokenizer))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
        print(f"prepare, {copies} copies: {rates[-1]:,.0f} tokens/s, peak {peak:.0f} MiB")
    most = bare(options.source, options.tokenizer)
    print(f"bare tokenizer: {most:,.0f} tokens/s, of which prepare has", ", ".join(f"{x / most:.0%}" for x in rates))


if __name__ == "__main__":
    main()
