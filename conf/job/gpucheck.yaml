# Check that torch can use the GPUs, and report the node's memory and CPUs.
name: gpucheck
fresh: true
