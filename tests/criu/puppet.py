"""The process that the tests dump: runs each line of Python that it is sent, and answers with its value."""

import ast
import os
import sys

COMMANDS, ANSWERS = 100, 101

scope = {}
exec("import fcntl, mmap, os, select, signal, socket, subprocess, sys, tempfile, threading, time", scope)
for fd in (COMMANDS, ANSWERS):
    os.set_inheritable(fd, False)
with open(COMMANDS) as commands:
    for line in commands:
        *statements, last = ast.parse(ast.literal_eval(line)).body
        try:
            if isinstance(last, ast.Expr):
                exec(compile(ast.Module(statements, []), "command", "exec"), scope)
                value = eval(compile(ast.Expression(last.value), "command", "eval"), scope)
            else:
                value = exec(compile(ast.Module([*statements, last], []), "command", "exec"), scope)
        except Exception as error:
            value = f"raised {error!r}"
        os.write(ANSWERS, f"{value!r}\n".encode())
sys.exit(0)
