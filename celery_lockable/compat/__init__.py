"""The only package that uses private parts of Celery, kombu, py-amqp and billiard.

``private_parts`` checks that those parts exist as a worker starts.
"""
