# What the launcher is told of the built-in jobs, of which its code knows nothing.

# The job of `plan`, `data` and `fetch`, where the command names none.
default_job: finetune

# The job whose `chat` serves that verb.
chat_job: generate

# `doctor` and `env check` look for these. Every run records their versions, with those that its job declares.
packages: [torch, transformers, tokenizers, peft, bitsandbytes, safetensors, numpy, pyarrow, openpyxl, chardet, ijson, sacrebleu]

# The short run that `doctor --report` makes on each partition: the main job's first steps, on the built-in sample.
trial: [job=distill, job.tune_teacher=never, train.max_steps=20, train.logging_steps=2, train.samples=0, eval.examples=0,
        refit.mode=never, time=15m, recovery.retries=1]
