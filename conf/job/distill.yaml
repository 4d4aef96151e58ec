# Train a small student to predict as a larger teacher does.
name: distill
teacher: HuggingFaceTB/SmolLM2-360M-Instruct
student: HuggingFaceTB/SmolLM2-135M-Instruct
