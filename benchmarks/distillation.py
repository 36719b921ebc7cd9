"""Does a teacher help? Usage: python -m benchmarks.distillation TRAIN.txt VALID.txt --out FOLDER [key=value ...]

The teacher has twice the layers, and four times the steps. Each student sees the same tokens and masks.
"""

import numpy as np

from benchmarks.recipes import arguments, prepare, spread, trial

OPTIMIZER = ["optimizer.name=muon", "optimizer.lr=0.01", "eval_interval=1dur"]
TEACHER = ["model.model_config.num_hidden_layers=4", "save_folder=teacher", "autoresume=true"]
STUDENTS = {
    "alone": [],
    "distilled": ["objective={name: masked_lm, teacher: {path: teacher}}"],
    "distilled, from its layers": ["objective={name: masked_lm, teacher: {path: teacher, copy_layers: true}}"],
}


def main():
    parser = arguments(__doc__)
    parser.set_defaults(steps=150)
    prepare(options := parser.parse_intermixed_args())
    teacher = trial(options, [*OPTIMIZER, *TEACHER], 4 * options.steps, seed=options.seeds)
    students = {name: [] for name in STUDENTS}
    for seed in range(options.seeds):
        for name, changes in STUDENTS.items():
            students[name].append(trial(options, [*OPTIMIZER, *changes], options.steps, seed))
    print("| Model | Held-out loss | Seconds |")
    for name, results in {"teacher": [teacher], **students}.items():
        print(f"| {name} | {spread(results)} | {np.mean([result['seconds'] for result in results]):.0f} |")


if __name__ == "__main__":
    main()
