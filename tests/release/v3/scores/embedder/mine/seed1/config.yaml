# Written by flexbert. `composer train.py` can run it too.
run_name: seed1
model:
  name: flex_bert
  pretrained_checkpoint: embedder
task:
  train: mine/train[.-]*
  eval:
    validation: mine/validation[.-]*
optimizer:
  name: adamw
  weight_decay: 0.01
  filter_bias_norm_wd: true
  lr: 5.0e-05
scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.06dur
algorithms:
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
max_duration: 3ep
global_train_batch_size: 32
global_eval_batch_size: 256
count_padding_tokens: false
seed: 1
eval_interval: 1ep
progress_bar: true
console_log_interval: 0.1dur
save_folder: scores/embedder/mine/seed1
save_interval: 20m
save_num_checkpoints_to_keep: 1
autoresume: true
