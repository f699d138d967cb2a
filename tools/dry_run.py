"""Build a config at any number of ranks in one process, on fake tensors, and step its first and last stages.

python tools/dry_run.py 1024 --config configs/70b.yaml
"""

import json
import sys

from credal_megatron.arguments import parse_request
from credal_megatron.errors import UserError
from credal_megatron.quiet import quiet_libraries
from credal_megatron.scaling.settings import check_ranks, settled

with quiet_libraries():  # Megatron and DeepSpeed log warnings on import
    from credal_megatron.scaling.dry_run import dry_run

if __name__ == "__main__":
    if not sys.argv[1:] or not sys.argv[1].isdecimal():
        sys.exit(__doc__)
    try:
        check_ranks("RANKS", ranks := int(sys.argv[1]))
        config, _ = settled(parse_request("dry_run.py RANKS", sys.argv[2:]), "bf16")
        print(json.dumps(dry_run(config, ranks, [0, config.parallel.pipeline - 1]), indent=2))
    except UserError as error:
        sys.exit(f"error: {error}")
