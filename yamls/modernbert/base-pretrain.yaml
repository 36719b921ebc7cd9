# ModernBERT-base, stage 1 of 3: pretraining at length 1,024. The published run had 1.7T tokens, on 8 H100s.
# The other stages and sizes extend this file. Each is safe to requeue at any time.
run_name: modernbert-base-pretrain
data_local: data/pretrain
data_remote:
eval_data_local: ${data_local}
tokenizer_name: answerdotai/ModernBERT-base
max_seq_len: 1024

model:
  name: flex_bert
  tokenizer_name: ${tokenizer_name}
  disable_train_metrics: true
  model_config:
    vocab_size: 50368
    num_hidden_layers: 22
    hidden_size: 768
    intermediate_size: 1152
    num_attention_heads: 12

    embedding_layer: sans_pos
    attention_layer: rope
    rotary_emb_base: 10000.0
    local_attn_rotary_emb_base: 10000.0
    sliding_window: 128
    global_attn_every_n_layers: 3
    attn_out_dropout_prob: 0.1
    mlp_layer: glu
    hidden_act: gelu
    head_pred_act: gelu
    normalization: layernorm
    norm_kwargs: {eps: 1e-5, bias: false}
    skip_first_prenorm: true
    final_norm: true

    init_method: full_megatron
    allow_embedding_resizing: true

train_loader:
  dataset:
    local: ${data_local}
    remote: ${data_remote}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: true
    mlm_probability: 0.3
    streaming: false
  num_workers: 2
  sequence_packing: true
  batch_size_warmup_global_min_size: 768
  batch_size_warmup_tokens: 50_000_000_000tok

eval_loader:
  dataset:
    local: ${eval_data_local}
    remote: ${data_remote}
    split: validation
    max_seq_len: ${max_seq_len}
    mlm_probability: 0.15
    streaming: false

optimizer:
  name: decoupled_stableadamw
  lr: 8e-4
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 1e-5
  filter_bias_norm_wd: true

scheduler:
  name: warmup_stable_decay
  t_warmup: 3_000_000_000tok
  t_decay: 0tok

max_duration: 1_719_000_000_000tok
count_padding_tokens: false
global_train_batch_size: 4608
device_train_microbatch_size: 96
global_eval_batch_size: 1024
eval_interval: 4000ba
seed: 17
precision: amp_bf16

console_log_interval: 100ba
callbacks:
  scheduled_gc: {}
  log_grad_norm: {batch_log_interval: 10}

save_folder: checkpoints/{run_name}
save_interval: 4000ba
autoresume: true
