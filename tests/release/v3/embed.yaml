objective: {name: embedding}
train_loader:
  dataset:
    streams: {plain: {local: plain}, hard: {local: hard}}
    split: train
    max_seq_len: 64
    shuffle: true
    one_source_a_step: true
  num_workers: 0
optimizer: {name: adamw, lr: 1e-3}
scheduler: {name: constant_with_warmup, t_warmup: 1ba}
max_duration: 6ba
global_train_batch_size: 6
count_padding_tokens: false
save_interval: 2ba
save_num_checkpoints_to_keep: 1
