# ModernBERT-base, stage 2 of 3: training at length 8,192, with a larger RoPE base in the global layers.
extends: base-pretrain.yaml

run_name: modernbert-base-context-extension
data_local: data/context-extension
eval_data_local: data/pretrain
max_seq_len: 8192

load_path: checkpoints/modernbert-base-pretrain
reset_time: true
restart_override: true

model:
  model_config:
    rotary_emb_base: 160000.0

train_loader:
  batch_size_warmup_global_min_size: null
  batch_size_warmup_tokens: null

optimizer:
  lr: 3e-4

scheduler:
  name: constant_with_warmup
  t_warmup: 0tok

max_duration: 250_000_000_000tok
global_train_batch_size: 576
device_train_microbatch_size: 12
