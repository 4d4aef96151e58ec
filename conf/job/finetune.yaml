# Train a model on examples.
name: finetune
model: HuggingFaceTB/SmolLM2-135M-Instruct
