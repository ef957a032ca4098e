"""The only package that uses private parts of Celery, kombu, py-amqp and billiard.

``probe`` checks that those parts exist as a worker starts.
"""
