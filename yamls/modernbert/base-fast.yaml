# ModernBERT-base in one stage, for a budget of 100B tokens. The whole recipe has not run at this size.
# "Measured" is at equal FLOPs, on 2 layers of width 64 and about 2M tokens; docs/methods.md has the evidence.
# There, QK-norm, ELECTRA and short documents first brought no clear gain, so they are left out.
run_name: modernbert-base-fast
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
    schedule:
      - {at: 60_000_000_000tok, mlm_probability: 0.15} # From Ankner et al., 2023. Move it with max_duration.
  num_workers: 2
  sequence_packing: true
  batch_size_warmup_global_min_size: 768
  batch_size_warmup_tokens: 3_000_000_000tok

eval_loader:
  dataset:
    local: ${eval_data_local}
    remote: ${data_remote}
    split: validation
    max_seq_len: ${max_seq_len}
    mlm_probability: 0.15

objective:
  name: masked_lm
  causal_until: 0.25dur # From Gisserot-Boukhlef et al., 2025. Measured: no gain beyond the seeds' range.

optimizer:
  name: muon # Measured: a lower loss. The rate and decay are ModernBERT's, which carry over by Liu et al., 2025.
  lr: 8e-4
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 0.0125
  filter_bias_norm_wd: true

scheduler:
  name: warmup_stable_decay
  t_warmup: 0.03dur
  t_decay: 0.4dur

max_duration: 100_000_000_000tok
count_padding_tokens: false
global_train_batch_size: 4608
device_train_microbatch_size: 96
global_eval_batch_size: 1024
eval_interval: 1000ba
seed: 17
precision: amp_bf16

console_log_interval: 100ba
callbacks:
  scheduled_gc: {}
  log_grad_norm: {batch_log_interval: 10}

save_folder: checkpoints/{run_name}
save_interval: 1000ba
autoresume: true
