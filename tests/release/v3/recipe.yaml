stages: [first.yaml, second.yaml, third.yaml, fourth.yaml, embed.yaml]
save_folder: runs
device: cpu
spike_guard: {action: skip}
