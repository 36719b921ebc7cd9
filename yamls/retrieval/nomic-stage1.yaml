# nomic's first contrastive stage: weakly related pairs, 16,384 a step, each step from one source.
# Write each source with its own prompts, and list it under `streams`:
#   flexbert prepare PAIRS --pairs --tokenizer answerdotai/ModernBERT-base --max-seq-len 2048 \
#     --query-prompt "search_query: " --document-prompt "search_document: " --out data/title-body
# For symmetric pairs, nomic puts "classification: " or "clustering: " before both texts.
run_name: embed-stage1
max_seq_len: 4096  # of a row's texts together

model:
  name: flex_bert
  pretrained_checkpoint: answerdotai/ModernBERT-base

objective:
  name: embedding
  loss: contrastive
  scale: 50
  pooling: mean
  query_prompt: "search_query: "
  document_prompt: "search_document: "

train_loader:
  dataset:
    streams:
      title_body: {local: data/title-body}
      question_answer: {local: data/question-answer}
    split: train
    max_seq_len: ${max_seq_len}
    shuffle: true
    one_source_a_step: true
  num_workers: 4

eval_loader:
  dataset: {local: data/question-answer, split: validation, max_seq_len: "${max_seq_len}"}

optimizer: {name: adamw, lr: 2e-4, betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01, filter_bias_norm_wd: true}
scheduler: {name: cosine_with_warmup, t_warmup: 0.05dur}  # nomic warms up for 700 steps
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}

max_duration: 1ep
global_train_batch_size: 16384  # every query meets all of them, on any number of GPUs
count_padding_tokens: false
eval_interval: 500ba

save_folder: checkpoints/{run_name}
save_interval: 30m
save_num_checkpoints_to_keep: 2
autoresume: true
