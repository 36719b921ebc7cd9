# More pretraining of a published ModernBERT, on your own text. The architecture and the tokenizer come
# with the weights. To change the vocabulary, set model.tokenizer_name too.
run_name: modernbert-continued
data_local: data/mine
max_seq_len: 1024

model:
  name: flex_bert
  pretrained_checkpoint: answerdotai/ModernBERT-base
  disable_train_metrics: true

train_loader:
  dataset: {local: "${data_local}", split: train, max_seq_len: "${max_seq_len}", shuffle: true, mlm_probability: 0.3}
  sequence_packing: true

eval_loader:
  dataset: {local: "${data_local}", split: validation, max_seq_len: "${max_seq_len}", mlm_probability: 0.15}

optimizer: {name: decoupled_stableadamw, lr: 5e-5, weight_decay: 1e-6, filter_bias_norm_wd: true}
scheduler: {name: warmup_stable_decay, t_warmup: 0.05dur, t_decay: 0.3dur}

max_duration: 1ep
count_padding_tokens: false
global_train_batch_size: 128
device_train_microbatch_size: auto
eval_first: true
eval_interval: 0.1dur

save_folder: checkpoints/{run_name}
save_interval: 30m
save_num_checkpoints_to_keep: 3
autoresume: true
