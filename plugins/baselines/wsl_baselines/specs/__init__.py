"""Each baseline's options, presets, search space and spec, in one module per supervision setting.

These modules import no torch, so that `wsl list` starts quickly.

Option defaults are the authors'. In the `paper` recipe, a baseline keeps the learning rate, batch
size, schedule and views that its authors give for CIFAR. The `quick` presets were chosen by the
covering rate of held-out rows.

The search spaces, which `wsl bench --trials` adds to the optimizer's, are PLENCH's unless a comment
gives a difference.
"""
