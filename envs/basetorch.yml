# torch for CUDA 12, which needs driver 525 and glibc 2.28: `retorta env basetorch` builds it, without a GPU.
# Retorta itself is not listed: each run carries its own frozen copy.
name: basetorch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      # The last torch whose default build is for CUDA 12. Later ones need driver 580, and Carbono may have 535.
      - torch==2.10.*
      - bitsandbytes>=0.50,<0.51
      - chardet>=7.8,<8
      - gguf>=0.19
      - huggingface_hub>=2.8,<3
      - hydra-core>=1.3.8,<1.4
      - ijson>=3.4
      - jinja2>=3.1
      - matplotlib>=3.10
      - numpy>=2
      - nvidia-ml-py>=12.535
      - omegaconf>=2.3,<2.4
      - openpyxl>=3.1,<3.2
      - peft>=0.22,<0.23
      - protobuf>=4
      - psutil>=6
      - pyarrow>=20
      - pyyaml>=6
      - rich>=13.7
      - sacrebleu>=2.6,<2.7
      - safetensors>=0.6
      - sentencepiece>=0.2
      - submitit==1.5.4
      - tensorboardX>=2.6
      - tokenizers>=0.23
      - transformers>=5.27,<6
