# A batch shell has not read the lines that `conda init` writes either.
for conda_exe in conda "${CONDA_EXE-}" mamba micromamba "${MAMBA_EXE-}" \
  ~/{miniforge3,miniconda3,anaconda3}/bin/conda ~/.local/bin/micromamba; do
  conda_exe=$(type -P "$conda_exe") && break
done
case ${conda_exe##*/} in
  conda) eval "$("$conda_exe" shell.bash hook)" ;;
  ?*) eval "$("$conda_exe" shell hook --shell bash)" && conda() { "${conda_exe##*/}" "$@"; } ;;
esac
