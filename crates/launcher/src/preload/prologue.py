"""Finds the imports of installed packages that a script begins with, without running any of the user's code.

It follows the script into the user's own modules, and stops at the first statement that could influence a
later import or notice an earlier one. So doing those imports first changes nothing.
"""

from __future__ import annotations

# `ast` would import modules that the user's folder may shadow.
import _ast as ast
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from importlib.machinery import ModuleSpec

    Step = tuple[str, Callable[[], None]]

PLAIN_VALUES = (ast.Constant, ast.Name, ast.Tuple, ast.List, ast.UnaryOp, ast.BinOp)
PLAIN_PARTS = (*PLAIN_VALUES, ast.expr_context, ast.operator, ast.unaryop)
PLAIN_CALLS = ("time.time", "time.monotonic", "time.perf_counter", "logging.getLogger")


class Obstacle(Exception):
    """Why nothing further can be imported ahead."""


def walk(*nodes: object) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, list):
            yield from walk(*node)
        elif isinstance(node, ast.AST):
            yield node
            yield from walk(*(getattr(node, field, None) for field in node._fields))


def dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def is_plain(value: ast.AST) -> bool:
    if isinstance(value, ast.Call):
        return dotted(value.func) in PLAIN_CALLS and all(map(is_plain, [*value.args, *value.keywords]))
    return all(isinstance(node, PLAIN_PARTS) for node in walk(value))


def only_defines(statement: ast.stmt) -> bool:
    def has_call(*nodes: object) -> bool:
        return any(isinstance(node, ast.Call) for node in walk(*nodes))

    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return not (statement.decorator_list or has_call(statement.args, statement.returns))
    if isinstance(statement, ast.ClassDef):
        is_bare = not (statement.decorator_list or statement.keywords or has_call(statement.bases))
        return is_bare and all(map(only_defines, statement.body))
    if isinstance(statement, ast.Assign):
        return all(map(is_plain, [*statement.targets, statement.value]))
    return isinstance(statement, ast.Pass) or (isinstance(statement, ast.Expr) and is_plain(statement.value))


def variable_set_by(statement: ast.stmt) -> str | None:
    """The name in `os.environ["NAME"] = "text"` or `os.environ.setdefault("NAME", "text")`."""
    parts: list[object] = []
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
        if isinstance(target, ast.Subscript) and dotted(target.value) == "os.environ":
            parts = [target.slice if sys.version_info >= (3, 9) else vars(target.slice).get("value"), statement.value]
    elif isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        parts = [*call.args, *call.keywords] if dotted(call.func) == "os.environ.setdefault" else []
    texts = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return texts[0] if len(texts) == len(parts) == 2 else None


def find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


def version(path: str) -> object:
    """Changes when a file is written, or when a folder gains or loses an entry."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class Prologue:
    def __init__(self, is_installed: Callable[[str], bool]) -> None:
        self.is_installed = is_installed
        self.obstacle = "it is no installed package that the script imports"
        self.steps: list[Step] = []
        self.versions = {path: version(path) for path in sys.path if is_installed(path + "/")}
        if os.path.isfile(sys.argv[0]):
            self.versions[sys.argv[0]] = version(sys.argv[0])
        # The user's modules that have been followed. Even installed, the script's package is the user's.
        self.followed: dict[str, ModuleSpec] = {}
        self.main_package = ""
        self.variables: dict[str, str] = {}

    def plan(self, kind: str, target: str) -> list[Step]:
        """`target` is a `file`, a `module` or a `command`. Each step comes with words for it."""
        try:
            if kind == "command":
                self.follow_source(target.encode(), "<string>", "__main__", "")
            elif kind == "file":
                self.follow_file(target, "__main__", "")
            elif target == "__main__":
                self.follow_file(os.path.join(sys.path[0], "__main__.py"), target, "")
            else:
                self.main_package = target.partition(".")[0]
                if self.follow_module(target, is_main=True).submodule_search_locations:
                    self.follow_module(f"{target}.__main__", is_main=True)
        except Obstacle as obstacle:
            self.obstacle = str(obstacle)
        return self.steps

    def has_changed(self) -> bool:
        """Whether the user's code or the set of installed packages is no longer what it was."""
        return any(version(path) != known for path, known in self.versions.items())

    def are_variables_overwritten(self) -> bool:
        """Whether an import has changed one that the script sets, and will set once more."""
        return any(os.environ.get(name) != value for name, value in self.variables.items())

    def follow_module(self, name: str, is_main: bool = False) -> ModuleSpec:
        parent = name.rpartition(".")[0]
        folders = list(self.follow_module(parent).submodule_search_locations or []) if parent else None
        if name not in self.followed:
            spec = find(name, folders)
            if not spec or not (spec.origin or ".py").endswith(".py"):
                raise Obstacle(f"the script first imports {name}, whose source is not found")
            self.followed[name] = spec
            if spec.origin:
                is_script = is_main and spec.submodule_search_locations is None
                self.follow_file(spec.origin, "__main__" if is_script else name, spec.parent or "")
        return self.followed[name]

    def follow_file(self, path: str, name: str, package: str) -> None:
        self.versions[path] = version(path)
        # Reading a pipe would leave nothing for Python.
        if not os.path.isfile(path):
            raise Obstacle(f"{path} is no ordinary file")
        with open(path, "rb") as file:
            self.follow_source(file.read(), path, name, package)

    def follow_source(self, source: bytes, path: str, name: str, package: str) -> None:
        tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        assert isinstance(tree, ast.Module)
        for statement in tree.body:
            variable = variable_set_by(statement)
            if isinstance(statement, ast.Import):
                for alias in statement.names:
                    if self.is_library(alias.name):
                        self.add(alias.name, ast.Import([alias], **position(statement)), path, name)
                    else:
                        self.follow_module(alias.name)
            elif isinstance(statement, ast.ImportFrom):
                self.follow_from(statement, path, name, package)
            elif variable:
                self.add("os", statement, path, name, variable)
            elif not only_defines(statement):
                raise Obstacle(f"line {statement.lineno} of {path} runs code first")

    def follow_from(self, statement: ast.ImportFrom, path: str, name: str, package: str) -> None:
        base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
        module = ".".join(filter(None, [base, statement.module]))
        if not statement.level and self.is_library(module):
            return self.add(module, statement, path, name)
        folders = list(self.follow_module(module).submodule_search_locations or [])
        for inner in (f"{module}.{alias.name}" for alias in statement.names):
            if folders and find(inner, folders):
                self.follow_module(inner)

    def is_library(self, module: str) -> bool:
        root = module.partition(".")[0]
        if root == self.main_package or root in self.followed:
            return False
        if root in sys.modules:
            return True
        spec = find(root, None)
        places = [spec.origin] if spec and spec.origin else list(spec and spec.submodule_search_locations or [""])
        return all(place in ("built-in", "frozen") or self.is_installed(place) for place in places)

    def add(self, module: str, statement: ast.stmt, path: str, name: str, variable: str = "") -> None:
        """Under its own file's name and line, which an import's warnings show."""
        code = compile(ast.Module([statement], []), path, "exec", dont_inherit=True)

        def step() -> None:
            exec(code, {"__name__": name, "os": os})
            if variable:
                self.variables[variable] = os.environ[variable]

        self.steps.append((f"importing {module}", step))


def position(statement: ast.stmt) -> dict[str, int]:
    return {name: getattr(statement, name) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset")}
