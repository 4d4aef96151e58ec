# torch for CUDA 12, and Carbono's default. Its packages are in envs/basetorch.yml.
conda: basetorch
file: basetorch.yml
