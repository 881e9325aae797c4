"""An e-graph in egglog, which finds the rules' matches and keeps the classes closed under congruence.

Egglog knows nothing of numbers or types: both are words to it. It lists each *question* that it meets, such as the sum
of two numbers or whether a rule suits some types, and is told the answer once. Layers repeat, so questions are few.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from egglog import bindings

from tilewright.egraph.graph import EGraph, Node
from tilewright.egraph.rules import SIGNS, Rule, is_sign
from tilewright.egraph.terms import NAME, NUMBER, Term, evaluate, names_in, subterms
from tilewright.errors import OptionError

#: What a question is about: the value or sign of numbers, a node's type, a type's cost, a rule, or two equal numbers.
VALUE, SIGN, TYPE, FREE, RULE, CLASH = "value", "sign", "type", "free", "rule", "clash"
#: Takes what it is about, an operator or a rule's position, and the words for its arguments. None is no answer.
Oracle = Callable[[str, str, Sequence[str]], str | None]
_BLANK = "-"
_PROCESS = os.getpid()  # egglog starts a thread as it is imported


def require_own_process() -> None:
    if os.getpid() != _PROCESS:
        hint = "compile before the fork, or start processes with the method spawn"
        raise OptionError(f"egglog would hang in a process that was forked after it had been used\n  hint: {hint}")


class Engine:
    """Rules take a millisecond each to compile, so an engine is kept, and is emptied after each search."""

    def __init__(self, rules: Sequence[Rule], *, is_typed: bool) -> None:
        self._egglog, self._lock, self._is_typed = bindings.EGraph(), Lock(), is_typed
        mentioned = (term for each in rules for term in subterms(each.claim.args) if term.value is None)
        self._tables = {key: f"op{n}" for n, key in enumerate(dict.fromkeys((x.op, len(x.args)) for x in mentioned))}
        self._width = max([2, *(arity for _, arity in self._tables), *(len(names_in(each.left)) for each in rules)])
        for text in (*self._declarations(), *(text for pair in enumerate(rules) for text in self._rule(*pair))):
            self._run(text)  # a piece at a time, since each token that is parsed gets a copy of the whole text
        self._steps = [self._egglog.parse_program(f"(run rule{n} 1)")[0] for n in range(len(rules))]

    def _run(self, text: str) -> list[Any]:
        return self._egglog.run_program(*self._egglog.parse_program(text))

    def _padded(self, words: Iterable[str], blank: str) -> list[str]:
        return [*words, *[blank] * self._width][: self._width]

    def _on_answer(self, facts: str, topic: str, words: Sequence[str], action: str, ruleset: str = "settle") -> str:
        """Two rules: one asks, and one acts on the answer, ``told``."""
        question = " ".join([f'"{topic}"', *self._padded(words, f'"{_BLANK}"')])
        asking = f"(rule ({facts}) ((asked {question})) :ruleset settle)"
        return f"{asking}(rule ({facts} (answer {question} told)) ({action}) :ruleset {ruleset})"

    def _declarations(self) -> Iterator[str]:
        words, columns = " ".join(["String"] * self._width), " ".join(f"c{n}" for n in range(self._width))
        yield "(sort T) (constructor Class (i64) T) (constructor Num (String) T) (function type (T) String :merge old)"
        yield f"(relation asked (String {words})) (relation answer (String {words} String))"
        yield f"(relation node (i64 String {' '.join(['i64'] * self._width)})) (relation fact (i64 String String))"
        yield "(ruleset load) (ruleset settle) (ruleset forget)"
        yield f"(rule ((asked topic {columns})) ((delete (asked topic {columns}))) :ruleset forget)"
        yield '(rule ((fact e "class" _w)) ((Class e)) :ruleset load)'
        yield '(rule ((fact e "number" w)) ((union (Class e) (Num w))) :ruleset load)'
        yield '(rule ((fact e "type" w)) ((set (type (Class e)) w)) :ruleset load)'
        yield self._on_answer("(= (Num a) (Num b)) (!= a b)", f"{CLASH} {_BLANK}", "ab", "")
        if self._is_typed:
            yield self._on_answer("(= e (Num a))", f"{TYPE} {NUMBER}", [], "(set (type e) told)")
        for sign in SIGNS:
            yield f'(relation is-{sign} (T)) (rule ((fact e "sign" "{sign}")) ((is-{sign} (Class e))) :ruleset load)'
            yield self._on_answer("(= e (Num a))", f"{SIGN} {sign}", "a", f"(is-{sign} e)")
        for (op, arity), table in self._tables.items():
            args = [f"c{n}" for n in range(arity)]
            node, words_of = f"({table} {' '.join(args)})", [f"w{each}" for each in args]
            loaded = f"(union (Class e) ({table} {' '.join(f'(Class {each})' for each in args)}))"
            yield f"(constructor {table} ({' '.join('T' * arity)}) T)"
            yield f'(rule ((node e "{table}" {columns})) ({loaded}) :ruleset load)'
            # Every way to spell a number would else lead to more numbers, without end.
            yield f"(rule ((= {node} (Num w))) ((subsume {node})) :ruleset settle)"
            numbers = "".join(f"(= {each} (Num w{each}))" for each in args)
            yield self._on_answer(f"(= e {node}) {numbers}", f"{VALUE} {op}", words_of, "(union e (Num told))")
            if self._is_typed:
                types = "".join(f"(= w{each} (type {each}))" for each in args)
                yield self._on_answer(f"(= e {node}) {types}", f"{TYPE} {op}", words_of, "(set (type e) told)")
            if self._is_typed and arity > 1:
                # Two nodes that differ only in an argument that costs nothing are as good as each other.
                twin = f"(= e {node}) (= e {node.replace('c1', 'x')}) (!= c1 x) (= c1 (ordering-max c1 x))"
                facts = f"{twin} (= w (type c1)) (= w (type x))"
                yield self._on_answer(facts, f"{FREE} {_BLANK}", "w", f"(subsume {node})")

    def _rule(self, position: int, rule: Rule) -> Iterator[str]:
        variables = {each: f"v{n}" for n, each in enumerate(names_in(rule.left))}

        def pattern(term: Term, args: Sequence[str]) -> str:
            if term.value is not None:
                return variables[term.value] if term.op == NAME else f'(Num "{term.value}")'
            return f"({self._tables[term.op, len(args)]} {' '.join(args)})"

        def sign(condition: Term) -> str:
            return f"(is-{condition.op} {evaluate(condition.args[0], pattern)})"

        facts, ruleset = " ".join([f"(= e {evaluate(rule.left, pattern)})", *map(sign, rule.signs)]), f"rule{position}"
        yield f"(ruleset {ruleset})"
        if is_sign(rule.claim):
            yield f"(rule ({facts}) ((is-{rule.claim.op} e)) :ruleset {ruleset if rule.is_users else 'settle'})"
        elif self._is_typed:
            facts += "".join(f"(= w{each} (type {each}))" for each in variables.values())
            words, action = [f"w{each}" for each in variables.values()], f"(union e {evaluate(rule.right, pattern)})"
            yield self._on_answer(facts, f"{RULE} {position}", words, action, ruleset)
        else:
            yield f"(rule ({facts}) ((union e {evaluate(rule.right, pattern)})) :ruleset {ruleset})"

    def _input(self, table: str, rows: Iterable[Iterable[Any]]) -> None:
        """A command takes as long as 300 rows of a file."""
        self._file.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
        self._egglog.run_program(bindings.Input(bindings.PanicSpan(), table, str(self._file)))

    @contextmanager
    def holding(self, graph: EGraph, types: Mapping[int, str], oracle: Oracle) -> Iterator[None]:
        """Nodes that no rule mentions stay outside."""
        with self._lock, TemporaryDirectory() as folder:
            self._file, self._graph, self._oracle = Path(folder, "rows.tsv"), graph, oracle
            self._answered: set[tuple[str, ...]] = set()
            nodes = [(number, node) for number, nodes in enumerate(graph.classes) for node in nodes]
            self._run("(push)")
            try:
                inside = ((e, self._tables.get((x.op, len(x.args))), x.args) for e, x in nodes)
                self._input("node", ((e, op, *self._padded(map(str, args), "0")) for e, op, args in inside if op))
                facts = [(e, "class", _BLANK) for e in range(len(graph.classes))]
                facts += [(e, "number", node.value) for e, node in nodes if node.op == NUMBER]
                facts += [(e, "sign", sign) for e, sign in graph.signs]
                self._input("fact", facts + [(e, "type", word) for e, word in types.items()])
                self._run("(run load 1)")
                yield
            finally:
                self._run("(pop)")

    def _ask(self, about: str, *words: str) -> str | None:
        topic, subject = about.split()
        return self._oracle(topic, subject, [each for each in words if each != _BLANK])

    def settle(self) -> bool:
        """Works out numbers, signs and types. Gives whether there was any new answer."""
        for rounds in count():
            found = self._run(f"(run settle {1 << 30}) (print-function asked {1 << 30}) (run forget 1)")[1]
            get: Any = (dag := found.termdag).get
            asked = dict.fromkeys(tuple(get(x).value.value for x in dag.get(row).args) for row, _ in found.terms)
            questions = [each for each in asked if each not in self._answered]
            self._answered.update(questions)
            answers = ((each, self._ask(*each)) for each in questions)
            if not (rows := [(*question, answer) for question, answer in answers if answer is not None]):
                return rounds > 0
            self._input("answer", rows)
        raise AssertionError

    def apply(self, position: int) -> tuple[int, bool]:
        """Applies a rule to what is new since its last turn. Gives its matches, and whether it added anything."""
        output: Any = self._egglog.run_program(self._steps[position])[0]
        report = output.report
        return sum(report.num_matches_per_rule.values()), report.updated

    def size(self) -> int:
        return sum(size for table, size in self._run("(print-size)")[0].sizes if table.startswith("op"))

    def contents(self, most: int) -> tuple[EGraph, list[int]]:
        """The e-graph as it is now, and the class there of each class that it began with.

        One rule may add many times the limit on nodes in one turn, so each operator keeps only its ``most`` oldest.
        """
        tables, numbers = self._egglog.freeze().functions, dict[Any, int]()
        begun = {self._egglog.value_to_i64(row.inputs[0]): row.output for row in tables["Class"].rows}
        found: list[tuple[int, Node]] = []

        def class_of(value: Any) -> int:
            return numbers.setdefault(value, len(numbers))

        places = [class_of(begun[number]) for number in range(len(begun))]
        for place, nodes in zip(places, self._graph.classes, strict=True):
            found += [(place, x._replace(args=tuple(places[each] for each in x.args))) for x in nodes]
        for row in tables["Num"].rows:
            found.append((class_of(row.output), Node(NUMBER, (), Fraction(self._egglog.value_to_string(*row.inputs)))))
        for (op, _), table in self._tables.items():
            rows = islice((row for row in tables[table].rows if not row.subsumed), most)
            found += [(class_of(row.output), Node(op, tuple(map(class_of, row.inputs)))) for row in rows]
        graph = EGraph([[] for _ in numbers])
        for place, node in dict.fromkeys(found):
            graph.classes[place].append(node)
        return graph, places
