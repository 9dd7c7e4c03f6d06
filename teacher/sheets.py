"""Problem sets and exams, drawn from the pool by a seed, and their marking schemes."""

import random
from typing import NamedTuple

from .problems import POOL, Instance, Problem, show

MARKS_PER_PART = 2
N_WEEKS, MIDTERM_WEEK = 14, 7
CORE = {  # the problems that are always examined
    "The policy gradient",
    "An episode ends inside a segment",
    "Generalised advantage estimation",
    "PPO's clip",
    "Double Q-learning",
}
_MINUTES_PER_PROBLEM = 15

_FOR_STUDENTS = (
    "Show your working. You may use a calculator. Give numbers to three significant digits. "
    "All logarithms are natural ones. Each part earns one mark for its method, and one for its "
    "result."
)
_FOR_MARKERS = (
    "Each part earns one mark for the method, and one for the result. Any valid method counts. "
    "Accept a number that is within 1% of ours. Where a part uses an earlier wrong result "
    "correctly, give both its marks. A result without any working earns one mark."
)


class Sheet(NamedTuple):
    title: str
    problems: list[Instance]
    is_exam: bool = False

    def markdown(self, *, answers: bool) -> str:
        """The students' sheet, or with `answers` its marking scheme."""
        marks = [MARKS_PER_PART * len(problem.parts) for problem in self.problems]
        minutes = f"You have {_MINUTES_PER_PROBLEM * len(marks)} minutes. " * self.is_exam
        blocks = [f"% {self.title}{': marking scheme' * answers}"]
        if self.is_exam and not answers:
            blocks.append("Name: " + r"\_" * 50)
        advice = _FOR_MARKERS if answers else minutes + _FOR_STUDENTS
        blocks.append(f"*There are {sum(marks)} marks. {advice}*")
        for i, (problem, total) in enumerate(zip(self.problems, marks, strict=True), 1):
            blocks += ["::: problem", f"## {i}. {problem.title} ({total} marks)", problem.setting]
            for part in problem.parts:
                blocks.append(f"a) {part.question}")
                if answers:
                    blocks.append(f"    **Method (1 mark).** {part.method}")
                    blocks.append(f"    **Result (1 mark).** {show(part.result)}")
            blocks.append(":::")
        return "\n\n".join(blocks)


def sheets(seed: int) -> dict[str, Sheet]:
    """A problem set for each week, the midterm and the final, by the paths of their files.

    The midterm has a problem from each of its weeks. The final has one from each later week, and
    three from the earlier ones. No problem is in both.
    """
    rng = random.Random(seed)
    seen: list[Instance] = []

    def n_known_results(instance: Instance) -> int:
        earlier = [part for each in seen if each.title == instance.title for part in each.parts]
        known = {show(part.result) for part in earlier}
        return sum(show(part.result) in known for part in instance.parts)

    def fresh(problem: Problem) -> Instance:
        """Some parts have the same result for all numbers, so take the best of many draws."""
        seen.append(min((problem.draw(rng) for _ in range(30)), key=n_known_results))
        return seen[-1]

    weeks = range(1, N_WEEKS + 1)
    by_week = {week: [problem for problem in POOL if problem.week == week] for week in weeks}
    result = {
        f"problems/week{week:02}": Sheet(f"Problems for week {week}", list(map(fresh, problems)))
        for week, problems in by_week.items()
    }
    for problems in by_week.values():
        rng.shuffle(problems)
        problems.sort(key=lambda problem: problem.title not in CORE)
    early, late = weeks[:MIDTERM_WEEK], weeks[MIDTERM_WEEK:]
    midterm = [by_week[week][0] for week in early]
    final = [by_week[week][1] for week in sorted(rng.sample(early, 3))]
    final += [by_week[week][0] for week in late]
    result["exams/midterm"] = Sheet("Midterm exam", list(map(fresh, midterm)), is_exam=True)
    result["exams/final"] = Sheet("Final exam", list(map(fresh, final)), is_exam=True)
    return result
