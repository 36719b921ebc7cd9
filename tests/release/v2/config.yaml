model:
  name: flex_bert
  tokenizer_name: prepared/tokenizer
  model_config:
    vocab_size: 96
    num_hidden_layers: 1
    hidden_size: 16
    intermediate_size: 16
    num_attention_heads: 2
    attention_layer: rope
    mlp_layer: glu
    embedding_layer: sans_pos
    normalization: rmsnorm
train_loader:
  dataset:
    local: prepared
    split: train
    streams: {a: {share: 3}, b: {share: 1}}
    order_version: 2
    max_seq_len: 32
    shuffle: true
    mlm_probability: 0.3
    masking: spans
  num_workers: 0
  sequence_packing: true
objective: {name: masked_lm, causal_until: 10ba}
optimizer: {name: normuon, lr: 1e-2, layer_decay: 0.9, freeze: {roles: [norm], until: 12ba}}
scheduler: {name: constant_with_warmup, t_warmup: 2ba}
spike_guard: {action: skip}
max_duration: 16ba
global_train_batch_size: 4
device: cpu
save_interval: 8ba
save_folder: run
autoresume: true
