# Teach a model to prefer the chosen answer of each pair to the rejected one.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
