"""The grader, a command with no public names: `python -m batchers.tutorials.grade --help`.

`grading` runs these steps for each file:

1. `submissions` lists the submitted files.
2. `students` works out whose each file is. `submitters` does so for the downloads of Moodle,
   `canvas` and `gradescope`.
3. `notebook` reads the cells, and `course` recognises the lesson.
4. `statements` splits the code, and `dependencies` picks the statements that an answer needs.
5. `runner` sends those to a `grading_worker` process, with the teacher's `private_checks`. The
   worker runs in a `sandbox` that shows only the `installed_paths`, its `resource_usage` is
   limited, and it replies with a `verdict`.

Then `reporting` writes the results. `gradebook_update` enters the totals in a platform's
`gradebook`, which is a `csv_table`, and finds each student's row by id or by `name_matching`.
"""
