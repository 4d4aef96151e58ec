# torch for the CPU. Its packages are in envs/torch-cpu.yml.
conda: torch-cpu
file: torch-cpu.yml
