"""A transformer with credal attention (arXiv 2510.12137), which can tell how little evidence each head found.

These are the models with a head. An export's `auto_map` looks up every class here, the config and the backbone too.
"""

from typing import Any, ClassVar, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.utils import can_return_tuple

from ..core.heads import ChoiceHead, log_evidence, token_sums
from .answering import AnsweringModel, ChoosingModel, ClassifyingModel
from .backbone import CredalModel, CredalPreTrainedModel
from .branching import run_branches
from .configuration import CredalConfig
from .generation import CredalGenerationMixin
from .outputs import CredalCausalLMOutput, CredalChoiceOutput, CredalClassifierOutput


class CredalForCausalLM(CredalPreTrainedModel, AnsweringModel, CredalGenerationMixin):
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CredalConfig) -> None:
        if config.classes or not config.causal:
            raise ValueError("this is a classifier or an encoder: load it with AutoModelForSequenceClassification")
        _refuse_choice_model(config)
        super().__init__(config)
        self.model = CredalModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @override
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        cache: Cache | None = None,
        output_vacuity: bool = False,
        **kwargs: Any,
    ) -> CredalCausalLMOutput:
        """The logits and, with `labels`, the loss. `logits_to_keep` does not shorten the vacuity."""
        base = self.model(
            *(input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache),
            cache=cache,
            output_vacuity=output_vacuity,
            return_dict=True,
            **kwargs,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep.cpu()
        logits = self.lm_head(base.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CredalCausalLMOutput(loss=loss, logits=logits, **base.passed_on())


class CredalForSequenceClassification(CredalPreTrainedModel, ClassifyingModel):
    """Reads the class at each row's last real token, where the tokenizer of an export puts an EOS."""

    def __init__(self, config: CredalConfig) -> None:
        _refuse_choice_model(config)
        super().__init__(config)
        self.model = CredalModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    @override
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        output_vacuity: bool = False,
        **kwargs: Any,
    ) -> CredalClassifierOutput:
        """The logits [batch, classes] and, with `labels`, the loss. Padding, on either side, needs `attention_mask`."""
        options = kwargs | {"use_cache": False, "output_vacuity": output_vacuity, "return_dict": True}
        base = self.model(input_ids, attention_mask, position_ids, inputs_embeds=inputs_embeds, **options)
        logits = self.score(_at_last_token(base.last_hidden_state, attention_mask))
        loss = None
        if labels is not None:
            mean_loss = self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
            loss = _scale_for_accumulation(mean_loss, labels, kwargs.get("num_items_in_batch"))
        return CredalClassifierOutput(loss=loss, logits=logits, **base.passed_on())


class CredalForMultipleChoice(CredalPreTrainedModel, ChoosingModel):
    """Gives each option a lower and an upper probability. A row is one whole question, as `encode` makes it."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: CredalConfig) -> None:
        if not config.choice_head:
            raise ValueError("this is not a multiple-choice model: train one with `credal finetune`")
        super().__init__(config)
        self.model = CredalModel(config)
        if config.choice_head != "published":
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        heads = config.num_hidden_layers * config.num_attention_heads if config.has_vacuity else 0
        self.choice_head = ChoiceHead(config.choice_head, config.hidden_size, heads)
        self.post_init()

    @can_return_tuple
    @override
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        option_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        output_vacuity: bool = False,
        **kwargs: Any,
    ) -> CredalChoiceOutput:
        """`option_ids` is k at the tokens at which option k is read, counted from 1. `labels` count from 0.

        `inputs_embeds` replace the embeddings of `input_ids`, which still say whose likelihood is read.
        """
        if option_ids is None or input_ids.ndim != 2 or option_ids.shape != input_ids.shape:
            raise ValueError("input_ids and option_ids must both be [batch, tokens]: make them with model.encode")
        embeds = self.model.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        counts = option_ids.amax(1)
        if self.config.choice_head == "published":
            base = self.model(None, real.long(), inputs_embeds=embeds, use_cache=False, output_vacuity=output_vacuity)
            last, vacuity = _at_last_token(base.last_hidden_state, real), base.vacuity
            read = [last.to(torch.promote_types(last.dtype, torch.float32)), *[last[:, :0]] * 3]
        else:
            wanted = output_vacuity or self.config.has_vacuity
            hidden, vacuity = run_branches(self.model, embeds.to(real.device), real, option_ids, wanted)
            places = (option_ids - 1 + (counts.cumsum(0) - counts)[:, None]).where(option_ids > 0, -1)
            read = self._read_options(input_ids, hidden, vacuity, places)
            vacuity = vacuity.permute(0, 2, 3, 1) if output_vacuity and vacuity is not None else None
        made = self.choice_head(*read, counts.tolist(), labels)
        absent = torch.arange(made.pignistic.size(1), device=counts.device) >= counts[:, None]
        loss = None
        if labels is not None:
            mean_loss = (made.loss + made.width_loss).mean()
            loss = _scale_for_accumulation(mean_loss, labels, kwargs.get("num_items_in_batch"))
        return CredalChoiceOutput(
            loss=loss,
            logits=made.pignistic.clamp(min=1e-30).log().masked_fill(absent.to(made.pignistic.device), -torch.inf),
            **{name: getattr(made, name) for name in ("belief", "plausibility", "pignistic", "width")},
            repaired=made.repaired.bool(),
            rescaled=made.rescaled.bool(),
            vacuity=vacuity,
        )

    def _read_options(self, ids: Tensor, hidden: Tensor, vacuity: Tensor | None, places: Tensor) -> list[Tensor]:
        """The sums that the head takes."""
        read = places >= 0
        logits = self.lm_head(hidden[read.roll(-1, 1)]).to(ids.device)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        likelihood = -F.cross_entropy(wide, ids[read], reduction="none")[:, None]
        evidence = likelihood[:, :0] if vacuity is None else log_evidence(vacuity[read].flatten(1))
        parts = hidden[read], evidence, likelihood, torch.ones_like(likelihood)
        return [token_sums(part, places[read], int(places.max()) + 1) for part in parts]


def _scale_for_accumulation(mean_loss: Tensor, labels: Tensor, total_label_count: Tensor | int | None) -> Tensor:
    """Trainer passes the number of labels in all accumulated batches, and then sums the batches' losses."""
    if total_label_count is None:
        return mean_loss
    label_count = labels.ne(-100).sum().to(mean_loss.device)
    fraction = label_count / torch.as_tensor(total_label_count, device=mean_loss.device)
    return (mean_loss * fraction).where(label_count > 0, 0)  # the mean of no labels is NaN


def _at_last_token(hidden: Tensor, attention_mask: Tensor | None) -> Tensor:
    # By the mask and not by the padding token, which is often the EOS itself.
    real = torch.ones_like(hidden[..., 0]) if attention_mask is None else attention_mask.to(hidden.device)
    return hidden[torch.arange(len(hidden), device=hidden.device), real.long().cumsum(1).argmax(1)]


def _refuse_choice_model(config: CredalConfig) -> None:
    if config.choice_head:
        raise ValueError("this is a multiple-choice model: load it with AutoModelForMultipleChoice")


def model_class(config: CredalConfig) -> type[CredalPreTrainedModel]:
    if config.choice_head:
        return CredalForMultipleChoice
    return CredalForSequenceClassification if config.classes else CredalForCausalLM
