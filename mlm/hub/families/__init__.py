"""Every family that can be imported and exported."""

from mlm.hub.families.bert import ALBERT, BERT, DISTILBERT, ELECTRA, MPNET, ROBERTA, XLM_ROBERTA
from mlm.hub.families.deberta import DEBERTA, DEBERTA_V2
from mlm.hub.families.modernbert import MODERNBERT
from mlm.hub.families.t5 import T5

_ALL = (BERT, MODERNBERT, DISTILBERT, ROBERTA, XLM_ROBERTA, ELECTRA, DEBERTA_V2, DEBERTA, T5, MPNET, ALBERT)
FAMILIES = {family.model_type: family for family in _ALL}
"""By `model_type`. Where several would do, the first is taken."""
