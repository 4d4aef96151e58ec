# Grow a model's vocabulary on the data, without training it.
name: refit
model: HuggingFaceTB/SmolLM2-135M-Instruct
