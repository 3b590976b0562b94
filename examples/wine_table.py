"""Writes wines.csv and new-wines.csv, for the tutorial in docs/tables.md.

The measurements are real (UCI Wine, as shipped with scikit-learn); the ambiguity is simulated.
"""

import numpy as np
from sklearn.datasets import load_wine

wines = load_wine(as_frame=True)
table, rng = wines.data, np.random.default_rng(0)
class_names = np.array(["cultivar A", "cultivar B", "cultivar C"])
candidate_mask = np.eye(3, dtype=bool)[wines.target] | (rng.random((len(table), 3)) < 0.4)

table.insert(0, "id", [f"{index:03}" for index in table.index])
is_new = table.index % 10 == 0
table[is_new].to_csv("new-wines.csv", index=False)
table["candidates"] = ["|".join(class_names[row]) for row in candidate_mask]
table[~is_new].to_csv("wines.csv", index=False)
