# Carbono's usual conda environment.
conda: basetorch
file: basetorch.yml
