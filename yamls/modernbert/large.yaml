# All of ModernBERT-large. Its first stage grows from the base model's, which it trains first unless that has finished.
stages: [base-pretrain.yaml, large-pretrain.yaml, large-context-extension.yaml, large-decay.yaml]
