"""The protocol of objectives.

Users write an ``Objective`` on confusion matrices. The built-in ones are each a ``TallyObjective``, which scores many
classifiers at once. The rest of the package holds a ``BoundObjective``, which hides that difference.
"""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError
from lightning_fax.objectives._checks import FloorCheck
from lightning_fax.objectives._classes import Classes
from lightning_fax.objectives._facts import NO_FACTS, Facts
from lightning_fax.objectives._matrices import OnDevice, on_matrices
from lightning_fax.objectives._parts import Floor, Measured, Part, parts_of


class Objective(Part, ABC):
    """A score of the joint confusion matrix, where higher is better.

    The matrix is K by K, with a row for each true class, and sums to 1. A plain function of it works wherever an
    objective does. Subclass this to add a smooth ``surrogate``, a ``violation``, or groups.

    Examples:
        >>> class FewFalseAlarms(Objective):
        ...     def __call__(self, confusion):
        ...         return confusion.trace() - 2 * confusion[0, 1]
        >>> FewFalseAlarms()(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.3000)
    """

    _classes: Facts | Classes = NO_FACTS  # checkpoints' hyperparameters store it under this name

    @abstractmethod
    def __call__(self, confusion: Tensor) -> Tensor:
        """Return the value of a joint confusion matrix, by which results are ranked."""

    def surrogate(self, confusion: Tensor) -> Tensor:
        """Return a smooth stand-in for the value. Its gradient steers the tuning, and must be finite at zero recall."""
        return self(confusion)

    def violation(self, confusion: Tensor) -> Tensor:
        """Return by how much the constraints are not met. Results are ranked by the least violation first."""
        return confusion.new_zeros(())

    @property
    def needs_groups(self) -> bool:
        """Whether it takes a G by K by K matrix (group, true, predicted), which sums to 1 as a whole."""
        return False

    def bind(
        self,
        train_counts: Iterable[int] | None = None,
        class_names: Iterable[str] | None = None,
        *,
        sample_size: int | None = None,
        group_names: Iterable[str] | None = None,
    ) -> Self:
        """Return a copy that knows the data. Fine-tuning and ``evaluate`` call this for you.

        Args:
            train_counts: Each class's number of training samples, which tells head from tail.
            class_names: Each class's name.
            sample_size: The number of samples behind the confusion matrix, for a ``confidence``.
            group_names: Each group's name.

        Returns:
            The copy. What is not given stays as it was.
        """
        told = copy.copy(self)
        told.given_facts = self.given_facts.told(
            train_counts, class_names, sample_size, group_names
        )
        return told

    @property
    def given_facts(self) -> Facts:
        # What `bind` was told.
        told = self._classes
        if isinstance(told, Classes):
            return NO_FACTS.told(told.train_counts, told.names, told.sample_size, told.group_names)
        return told

    @given_facts.setter
    def given_facts(self, facts: Facts) -> None:
        self._classes = facts


ObjectiveLike = Objective | Callable[..., Any] | str


class TallyObjective(Objective):
    """The base of the built-in objectives. A new one needs only ``value_of``.

    The methods on a tally give a number for each of its classifiers. Its groups are pooled unless ``needs_groups``.
    """

    def __call__(self, confusion: Tensor) -> Tensor:
        return self.value_of(self._tally(confusion), self.given_facts)

    def surrogate(self, confusion: Tensor) -> Tensor:
        return self.surrogate_of(self._tally(confusion), self.given_facts)

    def violation(self, confusion: Tensor) -> Tensor:
        return self.violation_of(self._tally(confusion), self.given_facts)

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        raise NotImplementedError

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        # A user's subclass may have a value of its own.
        return BoundObjective(self, facts).value(tally)

    def violation_of(self, tally: Tally, facts: Facts) -> Tensor:
        return tally.hits.new_zeros(tally.hits.shape[:-2])

    def measured_of(self, tally: Tally, facts: Facts) -> list[Measured]:
        """Return what each of the constraints measures."""
        return []

    def candidates_of(self, tally: Tally, facts: Facts) -> tuple[Tensor, Tensor] | None:
        """Where the value is the lowest of several rates, return those, and how many samples each counts as."""
        return None

    def prior_for(self, seen: Tensor, facts: Facts) -> Tensor | None:
        """Return the class frequencies at which the value is taken, if those are not the ``seen`` ones."""
        return None

    def applies_to(self, group: Tally, facts: Facts) -> bool:
        """Return whether the value means anything for this group alone."""
        return not self.needs_groups

    def title_for(self, facts: Facts) -> str:
        """Return the objective's name in tables and messages."""
        return _class_name_in_words(self)

    def _tally(self, confusion: Tensor) -> Tally:
        bound = BoundObjective(self)
        bound.check_groups(confusion.ndim == 3)
        return bound.scope(Tally.of(confusion))


class ObjectiveWrapper(TallyObjective):
    """An objective that takes its value from another."""

    @property
    @abstractmethod
    def wrapped(self) -> Objective: ...

    def passed_on(self, tally: Tally, facts: Facts) -> Tally:
        """Return the tally as the wrapped objective gets it."""
        return tally

    @property
    def nested_parts(self) -> list[Any]:
        return [self.wrapped]

    @property
    def needs_groups(self) -> bool:
        return any(part.needs_groups for part in self.nested_parts)

    def value_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self.inner_for(facts).value(self.passed_on(tally, facts))

    def surrogate_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self.inner_for(facts).surrogate(self.passed_on(tally, facts))

    def violation_of(self, tally: Tally, facts: Facts) -> Tensor:
        return self.inner_for(facts).violation(self.passed_on(tally, facts))

    def measured_of(self, tally: Tally, facts: Facts) -> list[Measured]:
        return self.inner_for(facts).measured(self.passed_on(tally, facts))

    def candidates_of(self, tally: Tally, facts: Facts) -> tuple[Tensor, Tensor] | None:
        return self.inner_for(facts).minimum_over(self.passed_on(tally, facts))

    def prior_for(self, seen: Tensor, facts: Facts) -> Tensor | None:
        return self.inner_for(facts).wanted_prior(seen)

    def applies_to(self, group: Tally, facts: Facts) -> bool:
        return self.inner_for(facts).applies_to(group)

    def title_for(self, facts: Facts) -> str:
        return self.inner_for(facts).title

    def inner_for(self, facts: Facts) -> "BoundObjective":
        return BoundObjective(self.wrapped, facts)


class FunctionObjective(TallyObjective):
    """A user's function of the confusion matrix."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, confusion: Tensor) -> Tensor:
        try:
            return self.function(confusion)
        except (RuntimeError, TypeError):
            # It may hold tensors on the model's device. Any other fault is raised again here.
            with OnDevice(confusion.device):
                return self.function(confusion)

    def title_for(self, facts: Facts) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return "objective" if name == "<lambda>" else name


class _UsersObjective(FunctionObjective):
    """Answers for a user's direct subclass of ``Objective``, which has none of the methods on a tally."""

    function: Objective

    @property
    def needs_groups(self) -> bool:
        return self.function.needs_groups

    def title_for(self, facts: Facts) -> str:
        return _class_name_in_words(self.function)


class BoundObjective:
    """An objective with the facts of some data. It scores tallies, whoever wrote the objective.

    Where a user has written a method on matrices, that method counts, also in a subclass of a built-in objective.

    Attributes:
        objective: The objective as it was given.
        facts: The given facts, completed by what the user has told ``Objective.bind``.
        built_in: The objective's methods on a tally.
    """

    def __init__(self, objective: Objective, facts: Facts = NO_FACTS) -> None:
        self.objective = objective
        self._users_methods = _users_methods(objective)
        if "bind" in self._users_methods:
            objective = _bound_by_user(objective, facts.filled_from(objective.given_facts))
        if objective.given_facts is not NO_FACTS:
            facts = facts.filled_from(objective.given_facts)
        self.facts = facts

        # A user's method may call that of a built-in base class, which then needs the facts.
        if self._users_methods:
            objective = copy.copy(objective)
            objective.given_facts = facts
        self._told = objective
        self.built_in = (
            objective if isinstance(objective, TallyObjective) else _UsersObjective(objective)
        )

    def with_facts(self, **changes: Any) -> "BoundObjective":
        """Return the objective with these fields of its ``Facts`` changed."""
        return BoundObjective(self.objective, replace(self.facts, **changes))

    # Scores

    def value(self, tally: Tally) -> Tensor:
        if "__call__" in self._users_methods:
            return self._on_matrices(self._told, tally)
        return self.built_in.value_of(self.scope(tally), self.facts)

    def surrogate(self, tally: Tally) -> Tensor:
        if "surrogate" in self._users_methods:
            return self._on_matrices(self._told.surrogate, tally)
        return self.built_in.surrogate_of(self.scope(tally), self.facts)

    def violation(self, tally: Tally) -> Tensor:
        if "violation" in self._users_methods:
            return self._on_matrices(self._told.violation, tally)
        return self.built_in.violation_of(self.scope(tally), self.facts)

    def minimum_over(self, tally: Tally) -> tuple[Tensor, Tensor] | None:
        """Where the value is the lowest of several rates, return those, and how many samples each counts as."""
        if "__call__" in self._users_methods:
            return None
        return self.built_in.candidates_of(self.scope(tally), self.facts)

    def measured(self, tally: Tally) -> list[Measured]:
        """Return what each of the constraints measures."""
        return self.built_in.measured_of(self.scope(tally), self.facts)

    def checks(self, tally: Tally) -> list[FloorCheck]:
        """Return the verdict on each constrained value of one classifier."""
        rows = self.facts.sample_size
        return [check for part in self.measured(tally) for check in part.checks(rows)]

    def relaxed(self, tally: Tally) -> tuple[Tensor, Tensor]:
        """Return the surrogate without the constraints' penalty, and by how much each is missed (below 0: met)."""
        excess = [part.excess() for part in self.measured(tally)]
        innermost, seen = self.innermost(tally)
        return innermost.surrogate(seen), torch.cat([tally.hits.new_zeros(0), *excess])

    def innermost(self, tally: Tally) -> tuple["BoundObjective", Tally]:
        """Return the objective inside any ``Constrained`` and ``AtPrior``, and the tally as it gets it."""
        if not isinstance(self.built_in, ObjectiveWrapper):
            return self, tally
        inner = self.built_in.inner_for(self.facts)
        return inner.innermost(self.built_in.passed_on(tally, self.facts))

    def scope(self, tally: Tally) -> Tally:
        """Return the tally with its groups pooled, unless the objective reads them."""
        return tally if self.needs_groups else tally.pooled()

    # What the objective is, and what it needs

    @property
    def title(self) -> str:
        return self.built_in.title_for(self.facts)

    @property
    def needs_groups(self) -> bool:
        return self.objective.needs_groups

    @property
    def constraints(self) -> list[Floor]:
        return [part for part in parts_of(self.objective) if isinstance(part, Floor)]

    @property
    def has_requirements(self) -> bool:
        """Whether there is a constraint, or a user's own ``violation``."""
        parts = parts_of(self.objective)
        return any(isinstance(p, Floor) or "violation" in _users_methods(p) for p in parts)

    @property
    def has_margins(self) -> bool:
        """Whether some requirement asks for more than that its level is met."""
        return self.facts.with_margins and any(floor.confidence for floor in self.constraints)

    @property
    def reads_matrices(self) -> bool:
        """Whether a tally must hold the whole confusion matrices."""
        return any(map(takes_matrices, parts_of(self.objective)))

    @property
    def reads_train_counts(self) -> bool:
        """Whether it tells head from tail by the training counts. A user's own ``bind`` may read them too."""
        parts = parts_of(self.objective)
        return any(part.reads_train_counts or "bind" in _users_methods(part) for part in parts)

    def applies_to(self, group: Tally) -> bool:
        """Return whether the value means anything for this group alone."""
        return self.built_in.applies_to(group, self.facts)

    def wanted_prior(self, seen: Tensor) -> Tensor | None:
        """Return the class frequencies that an ``AtPrior`` puts in the place of ``seen``, or None without one."""
        return self.built_in.prior_for(seen, self.facts)

    def check_groups(self, has_groups: bool) -> None:
        """Refuse an objective that needs groups, where the data has none."""
        if self.needs_groups and not has_groups:
            raise UsageError(
                f"The objective ({self.title}) or one of its constraints is about groups, but the "
                "data has none. Set `group_key` to the batch field that holds them, or give "
                "`groups`, with an entry for each sample."
            )

    def _on_matrices(self, method: Callable[[Tensor], Any], tally: Tally) -> Tensor:
        # Where groups overlap, a built-in base class adds up their combinations itself.
        if self.needs_groups and self.built_in is not self._told:
            tally = tally.by_group(self.facts.groups)
        assert tally.matrices is not None, "the caller asks `reads_matrices`"
        matrices = tally.matrices if self.needs_groups else tally.matrices.sum(-3)
        return on_matrices(method, matrices, tally.hits.ndim > 2, self.title)


def takes_matrices(part: Part) -> bool:
    """Return whether this part itself needs the whole confusion matrix, whatever is inside it."""
    return part.reads_matrices or bool(_users_methods(part) - {"bind"})


# The methods that a `BoundObjective` need not call, since the methods on a tally stand for them.
_OWN_METHODS = {
    TallyObjective.__call__,
    TallyObjective.surrogate,
    TallyObjective.violation,
    Objective.violation,
    Objective.bind,
}


def _users_methods(part: Part) -> set[str]:
    """Return the names of the public methods that run a user's code."""
    if not isinstance(part, Objective):
        return set()
    names = "__call__", "surrogate", "violation", "bind"
    return {name for name in names if getattr(type(part), name) not in _OWN_METHODS}


def _bound_by_user(objective: Objective, facts: Facts) -> Objective:
    """Call a user's own ``bind``. It need not take ``group_names`` unless the objective is about groups."""
    size = None if facts.sample_size is None else round(facts.sample_size)
    groups = {"group_names": facts.group_names} if objective.needs_groups else {}
    return objective.bind(facts.train_counts, facts.task.class_names, sample_size=size, **groups)


def _class_name_in_words(objective: Objective) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", type(objective).__name__).lower()
