# All of ModernBERT-base: composer train.py yamls/modernbert/base.yaml
stages: [base-pretrain.yaml, base-context-extension.yaml, base-decay.yaml]
