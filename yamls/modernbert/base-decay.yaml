# ModernBERT-base, stage 3 of 3: the learning rate decays on the best data.
extends: base-context-extension.yaml

run_name: modernbert-base-decay
data_local: data/decay
load_path: checkpoints/modernbert-base-context-extension

scheduler:
  name: one_minus_sqrt
  t_decay: 1dur
  alpha_f: 0.001

max_duration: 50_000_000_000tok
eval_interval: 1000ba
save_interval: 1000ba
