# Any program, with Retorta's environment, GPU check, frozen code, log and sweeps:
#   python -m launcher job=script -- python train.py --lr 1e-4
name: script
command: []
