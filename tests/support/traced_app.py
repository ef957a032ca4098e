"""The test tasks under OpenTelemetry or Sentry, as the setting ``traced_by`` says. Both write to the history only."""

from tests.support import batch_tasks
from tests.support.history import History
from tests.support.second_call_app import _config, app

history = History(_config.parent)
batch_tasks.add_tasks(app)


def start_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                parent, failed = span.parent and span.parent.span_id, not span.status.is_ok
                history.write(
                    span=span.context.span_id, name=span.name, parent=parent, failed=failed, **span.attributes
                )

    class Processor(SimpleSpanProcessor):
        def on_start(self, span, parent_context=None):
            history.write(opened=span.context.span_id)

    provider = TracerProvider()
    provider.add_span_processor(Processor(Exporter()))
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


def start_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.transport import Transport

    class ToHistory(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                history.write(**{item.type: item.payload.json})

    integrations = [CeleryIntegration(monitor_beat_tasks=True)]
    sentry_sdk.init(
        transport=ToHistory(), integrations=integrations, auto_enabling_integrations=False, traces_sample_rate=1
    )


{"opentelemetry": start_opentelemetry, "sentry": start_sentry}[app.conf.traced_by]()
