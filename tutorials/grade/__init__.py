"""The grader, a command with no public names: `python -m batchers.tutorials.grade --help`.

`finding` lists the submitted files. `students` says whose they are, and `downloads` does so for a
platform's files, with `canvas` and `gradescope`. `reading` takes out their cells, and `course`
recognises the lesson. `selecting` picks the `statements` that an answer needs, which `running`
hands to a `worker` process, along with a teacher's `private` checks. The worker runs in a `sandbox`
that shows only the `installation`, is held to limits on its `usage`, and replies with a `verdict`.
`marking` joins these steps, and `reporting` writes the results. `filling` matches `names` and ids
to enter the totals in a platform's `gradebook`, which is a CSV `table`.
"""
