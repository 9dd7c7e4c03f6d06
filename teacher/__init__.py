"""What only a teacher needs: solved assignments, slides, problems, exams and the project.

This package is not installed. It runs from a clone, as `python -m teacher`.
"""
