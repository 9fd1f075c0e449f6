"""Names from lesson 05. None of them imports the `transformers` library until it is called."""

from ..exercises.bert import check_adapter_training, check_reentrant_bert, check_three_layers
from ..models.bert import BertClassifier, bert_batch, load_bert
from ..panels.bert import bert_panel
from ..scenarios.bert import layer_runs

__all__ = [
    "BertClassifier",
    "bert_batch",
    "bert_panel",
    "check_adapter_training",
    "check_reentrant_bert",
    "check_three_layers",
    "layer_runs",
    "load_bert",
]
