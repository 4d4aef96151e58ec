# The interpreter that submits the job, with the modules that its shell has loaded.
conda: null
venv: null
