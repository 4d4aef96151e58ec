"""What job=distill does around its training: the teacher, its answers, the baseline and the verdict."""
