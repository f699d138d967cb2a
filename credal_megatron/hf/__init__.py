"""The transformers model that an export carries. Importing it lets the Auto classes load one without remote code.

Modules here import only torch, transformers, each other and modules of `core`, always as `from .x import y`
or `from ..core.x import y`: `write_code` follows those lines.
"""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultipleChoice,
    AutoModelForSequenceClassification,
)

from .backbone import CredalModel
from .configuration import CredalConfig
from .modeling import CredalForCausalLM, CredalForMultipleChoice, CredalForSequenceClassification
from .remote import write_code

__all__ = [
    "CredalConfig",
    "CredalForCausalLM",
    "CredalForMultipleChoice",
    "CredalForSequenceClassification",
    "CredalModel",
    "write_code",
]

AutoConfig.register(CredalConfig.model_type, CredalConfig, exist_ok=True)
AutoModel.register(CredalConfig, CredalModel, exist_ok=True)
AutoModelForCausalLM.register(CredalConfig, CredalForCausalLM, exist_ok=True)
AutoModelForMultipleChoice.register(CredalConfig, CredalForMultipleChoice, exist_ok=True)
AutoModelForSequenceClassification.register(CredalConfig, CredalForSequenceClassification, exist_ok=True)
