# MosaicBERT-base: ALiBi and GLU, for 70,000 steps at length 128.
run_name: mosaic-bert-base
data_local: data/c4
tokenizer_name: google-bert/bert-base-uncased
max_seq_len: 128

model:
  name: mosaic_bert
  tokenizer_name: ${tokenizer_name}

train_loader:
  dataset: {local: "${data_local}", split: train, max_seq_len: "${max_seq_len}", shuffle: true, mlm_probability: 0.3}

eval_loader:
  dataset: {local: "${data_local}", split: validation, max_seq_len: "${max_seq_len}", mlm_probability: 0.15}

optimizer: {name: decoupled_adamw, lr: 5e-4, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 1e-5}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0.06dur, alpha_f: 0.02}

max_duration: 286_720_000sp
global_train_batch_size: 4096
device_train_microbatch_size: 128
eval_interval: 2000ba

save_folder: checkpoints/{run_name}
save_interval: 3500ba
autoresume: true
