# Carbono, at UFABC. To change it, copy this file to conf/cluster/ in your own folder.
scheduler: slurm

# Submission asks Slurm for each partition's real size and time limit. The counts below are assumptions,
# and serve only where Slurm cannot be asked, as when `script` runs on a laptop.
partitions:
  metano:
    gpu: A30
    gpu_memory: 23.5G
    gpus_per_node: 2
  etileno:
    gpu: A40
    gpu_memory: 44.35G
    gpus_per_node: 2
  grafeno:
    cpus_per_node: 16

# The hashes change when the site rebuilds a module: `module avail` lists today's names.
modules:
  - miniconda3/22.11.1-gcc-12.2.0-qnqpe5k
  - cuda/12.2-gcc-12.2.0-cexgeyz
conda_init: eval "$(conda shell.bash hook)"

# For `--remote`. On campus, `cluster.gate=null` goes straight to the login node.
login: carbono.ufabc.int.br
gate: hpc.ufabc.edu.br

default_env: basetorch
default_cpus: 8
default_mem: 24G
default_time: 24h
