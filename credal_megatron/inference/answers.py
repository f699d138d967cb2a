"""An export's replies, classes and choices, and its replies as tokens and generations."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from transformers import PreTrainedModel

from ..core.features import Readings
from ..errors import CheckpointError
from ..hf import CredalForCausalLM
from ..hf.choosing import choose
from ..hf.classifying import Classification, classify
from ..hf.generation_settings import GenerationSettingsError
from ..hf.replies import Replier, Reply
from ..hf.verdicts import on_reply
from .export import Encoded, Export
from .network import running
from .options import Decoding
from .results import Generation, Token
from .sampling import create_chooser

log = logging.getLogger(__name__)


def stream(network: CredalForCausalLM, export: Export, prompt: list[int], options: Decoding) -> Iterator[Token]:
    """Yield the tokens after a leading think block. There are none if the reply ends before its answer."""
    replier, length = _create_replier(network, export), export.answer_length(options)
    out_of_memory_message = "The GPU ran out of memory. Shorten the prompt, or lower --max-new-tokens."
    with running(out_of_memory_message), _refuse_invalid_settings(export):
        readings = None
        for pieces, readings in replier.stream(prompt, length, create_chooser(network, options)):
            yield from _tokens(pieces, readings)
    if readings is None:
        log.warning(f"The reply ended inside its think block, with --max-new-tokens {length}, so it has no answer")


def replies(
    network: CredalForCausalLM, export: Export, prompts: dict[int, list[int]], options: Decoding, batch_size: int
) -> Iterator[tuple[int, Reply]]:
    """Each prompt's key and its reply, a batch at a time."""
    if prompts:
        replier, length = _create_replier(network, export), export.answer_length(options)
        with running(), _refuse_invalid_settings(export):
            yield from replier.replies(prompts, length, batch_size, create_chooser(network, options))


def pick(
    network: PreTrainedModel, rows: Mapping[int, Encoded], batch_size: int
) -> Iterator[tuple[int, Classification]]:
    """For a model that writes no text: each row's key, and its class or its option."""
    yield from classify(network, {key: row.ids for key, row in rows.items() if not row.question}, batch_size)
    yield from choose(network, {key: (x.question, x.task.options) for key, x in rows.items() if x.question}, batch_size)


def generation(reply: Reply, export: Export) -> Generation:
    verdict = on_reply(reply, export.for_questions)
    if verdict.pop("answer") is None:
        return Generation(text=None, tokens=[], **verdict)
    return Generation(text=reply.text, tokens=_tokens(reply.pieces, reply.readings), **verdict)


def _create_replier(network: CredalForCausalLM, export: Export) -> Replier:
    tokenizer = export.tokenizer
    return Replier(
        network,
        lambda text: tokenizer.encode([text])[0],
        tokenizer.decode,
        export.special_token_ids.get,
        lambda: export.transformers_tokenizer,
        export.stop_ids,
        legacy_decoding=export.for_questions is not None and export.for_questions.legacy_decoding,
    )


@contextmanager
def _refuse_invalid_settings(export: Export) -> Iterator[None]:
    try:
        yield
    except GenerationSettingsError as error:
        raise CheckpointError(f"{export.folder}: {error}") from error


def _tokens(pieces: list[str], readings: Readings) -> list[Token]:
    probabilities = readings.log_probability.double().exp()
    doubts = 1 - readings.top_log_probability.double().exp()
    heads = readings.vacuity.double()
    vacuities = heads[:, -1].mean(1).tolist() if heads.numel() else [None] * len(pieces)
    return list(map(Token, pieces, readings.tokens.tolist(), probabilities.tolist(), doubts.tolist(), vacuities))
