"""What the fork server loads once, so that each rank of each test starts in a moment."""

from flexbert.system.startup import quick_imports

with quick_imports():
    import scipy.stats  # noqa: F401
    import sklearn.metrics  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401
    from transformers import AutoTokenizer, BertForMaskedLM, PreTrainedTokenizerFast  # noqa: F401

    import flexbert.main
    import flexbert.training.trainer  # noqa: F401
