"""A private PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.processes import Process, find_program, free_port


class Postgres(Process):
    """It refuses to run as root, so root runs it as ``nobody``, in a folder that this user can reach."""

    def __init__(self, directory):
        on_debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")))
        initdb = Path(find_program(*on_debian, "initdb")).resolve()
        self.port, self._data = free_port(), Path(tempfile.mkdtemp())
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._data, self._user)
        create = [initdb, "--pgdata", self._data, "--username", "tests", "--auth", "trust", "--no-sync", "-E", "UTF8"]
        subprocess.run([*create, "--no-locale"], user=self._user, cwd=self._data, check=True, capture_output=True)
        command = [initdb.with_name("postgres"), "-D", self._data, "-h", "127.0.0.1", "-p", self.port, "-k", "", "-F"]
        super().__init__("postgres", command, directory)
        self.wait_for_log("ready to accept connections")

    def start(self):
        with self._log.open("ab") as log:
            self.popen = subprocess.Popen(
                self._command, user=self._user, cwd=self._data, stdout=log, stderr=log, start_new_session=True
            )

    def query(self, sql, *values):
        address = {"host": "127.0.0.1", "port": self.port, "user": "tests", "dbname": "postgres"}
        with psycopg.connect(**address, autocommit=True) as connection:
            return connection.execute(sql, values).fetchall()

    def drop_connections(self):
        self.query("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE application_name = 'site'")

    def teardown(self):
        self.kill("SIGQUIT")  # unlike SIGKILL, this frees its shared memory
        self.wait()
        shutil.rmtree(self._data)
