# torch for CUDA 13. Its packages are in envs/torch-cuda13.yml.
conda: torch-cuda13
file: torch-cuda13.yml
