import copy
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import ClassVar
from uuid import uuid4

import pytest

from celery_lockable import ConfigurationError, LockableError
from celery_lockable.locks import Lock, Semaphore
from celery_lockable.objects import ClassField, Counter, Field, Hash, List, Set, SortedSet, Value, WorkQueue
from tests.support.forks import Forks


class Team:
    hits = Field(Counter, start=10)
    motto = Field(Value, default="none")
    news = Field(List, maxlength=3)
    tags = Field(Set)
    stats = Field(Hash)
    scores = Field(SortedSet)
    jobs = Field(WorkQueue)
    lock = Field(Lock, timeout=0)
    seats = Field(Semaphore, limit=2)
    founded = ClassField(Counter)
    names = ClassField(Set)
    draw = ClassField(Lock)

    def __init__(self, id):
        self.id = id


def test_each_id_has_its_own_objects_with_the_declared_options(server):
    assert [Team(id).hits.increment() for id in (1, "1", 0, uuid4())] == [11, 12, 11, 11]
    Team(1).news.extend(range(5))
    Team(1).jobs.push(7)
    assert (Team(1).news, Team(2).news, Team(1).motto.value, Team(1).jobs.items()) == ([2, 3, 4], [], "none", [7])
    with Team(1).seats:
        assert not Team(1).seats.locked()


def test_a_key_ends_with_the_class_the_id_and_the_field(server):
    Team(42).hits.increment()
    Team.founded.increment()
    name = f"lockable:v1:counter:{__name__}.Team"
    assert server.our_keys() == [f"{name}:42:hits", f"{name}:founded"]


def test_classes_of_one_name_and_subclasses_do_not_collide(server):
    twin = type("Team", (), {"__module__": "elsewhere", "id": 1, "hits": Field(Counter)})

    class Reserves(Team):
        pass

    assert len({twin().hits.key, Team(1).hits.key, Reserves(1).hits.key}) == 3
    assert Reserves.hits.for_id(1).key == Reserves(1).hits.key


def test_a_class_can_name_its_id_its_keys_and_its_redis(server):
    class Page:
        lockable_id, lockable_name, lockable_redis = "slug", "page", server.url[:-1] + "1"
        slug = "home"
        views = Field(Counter)
        here = Field(Counter, redis=server.url)

    Page().views.increment()
    Page().here.increment(5)
    assert server.our_keys() == ["lockable:v1:counter:page:home:here"]
    assert Counter("page:home:views", redis=Page.lockable_redis).value == 1


def test_a_class_field_is_shared_by_the_class_and_its_instances(server):
    assert [holder.founded.increment() for holder in (Team, Team(1), Team(None))] == [1, 2, 3]
    Team(1).names = ["a"]
    assert Team.names == {"a"}
    Team.draw.acquire()
    Team(1).draw.release()


def test_a_field_is_reached_by_id_without_an_instance(server):
    Team.hits.for_id(7).increment()
    assert Team(7).hits.value == 11
    with Team.lock.for_id("7"):
        assert Team(7).lock.owned()


def test_assignment_replaces_a_collection(server):
    team = Team(1)
    for number in (1, 2):
        team.motto, team.news, team.tags, team.stats, team.scores = number, [number], {number}, {number: 0}, {number: 1}
    assert (team.motto.value, team.news, team.tags, team.stats, team.scores) == (2, [2], {2}, {2: 0}, {2: 1})
    Team(2).news, Team(2).motto = team.news, team.motto
    team.news = []
    assert (team.news, Team(2).news, Team(2).motto.value) == ([], [2], 2)


def test_racing_in_place_operators_on_a_field_lose_nothing(server):
    def work(number):
        for member in range(number * 40, number * 40 + 40):
            Team(1).tags |= {member}

    with Forks() as forks:
        forks.race(4, work)
    assert Team(1).tags == set(range(160))


@pytest.mark.parametrize("field", ["hits", "founded", "lock", "jobs"])
def test_counters_locks_and_queues_cannot_be_assigned(field):
    with pytest.raises(AttributeError, match=f"Team.{field} is a .* cannot be assigned"):
        setattr(Team(1), field, 5)


@pytest.mark.parametrize("id", [None, ""])
def test_an_object_with_no_id_yet_gets_a_clear_error(id):
    with pytest.raises(ConfigurationError, match="this Team has no id yet, so it has no hits"):
        Team(id).hits.increment()


def test_a_lock_field_is_one_lock_however_it_is_reached(server):
    team = Team(1)
    team.lock.acquire()
    with pytest.raises(LockableError, match="already holds"):
        Team(1).lock.acquire()
    with Forks() as forks:
        assert forks.race(2, lambda id: Team(id).lock.acquire()) == [True, False]
    assert vars(copy.deepcopy(team)) == pickle.loads(pickle.dumps(vars(team))) == {"id": 1}
    team.lock.release()
    assert not team.lock.locked()


def test_fields_work_on_dataclasses(server):
    @dataclass(frozen=True, slots=True)
    class Order:
        id: int
        tries = Field(Counter)

    @dataclass
    class Cart:
        id: int
        lines: Field[List] = Field(List)  # noqa: RUF009

    Cart(1).lines.append("tea")
    assert (Order(1).tries.increment(), Order(1).tries.increment(), Cart(1).lines) == (1, 2, ["tea"])


def test_replacing_a_dataclasss_id_leaves_a_class_variables_data_alone(server):
    @dataclass
    class Cart:
        id: int
        lines: ClassVar[Field[List]] = Field(List)

    Cart(1).lines, Cart(2).lines = ["tea"], ["jam"]
    assert replace(Cart(1), id=2).lines == ["jam"]


def test_adding_in_place_loses_nothing_when_the_redis_comes_from_a_classmethod(server, forks):
    class Log:
        id, lines = 1, Field(List)

        @classmethod
        def lockable_redis(cls):
            return server.redis

    def write(_):
        for number in range(50):
            Log().lines += [number]

    forks.race(4, write)
    assert len(Log().lines) == 200


DJANGO = """
import sys, django, pytest
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()
from django.db import connection, models
from celery_lockable import ConfigurationError
from celery_lockable.locks import Lock
from celery_lockable.objects import Counter, Field

class Counted(models.Model):
    lockable_redis = sys.argv[1]
    views = Field(Counter)
    lock = Field(Lock)
    class Meta: abstract, app_label = True, "shop"

class Post(Counted): pass
class Photo(Counted): pass
class Draft(Post):
    class Meta: proxy, app_label = True, "shop"

with connection.schema_editor() as editor:
    editor.create_model(Post)
with pytest.raises(ConfigurationError, match="no id yet"):
    Post().views
with Post.objects.create().lock:
    print(Post.objects.get().views.increment(), Draft.objects.get().views.increment(), Photo(id=1).views.value)
    print(Draft.objects.get().lock.locked())
"""


def test_fields_work_on_django_models_and_a_proxy_shares_its_models(server):
    run = subprocess.run([sys.executable, "-c", DJANGO, server.url], capture_output=True, text=True, timeout=120)
    assert run.stdout.split() == ["1", "2", "0", "True"], run.stderr


def test_a_wrong_declaration_fails_where_it_is_written():
    with pytest.raises(ConfigurationError, match="takes a type"):
        Field(Counter("made"))
    with pytest.raises(ConfigurationError, match="maxlength"):
        Field(List, maxlength=-1)
    with pytest.raises(TypeError, match="begin"):
        Field(Counter, begin=1)
