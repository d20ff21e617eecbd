FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/relayd UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock ./
RUN uv sync --frozen --no-default-groups --extra otel --no-install-project
COPY README.md ./
COPY relayd relayd
RUN uv sync --frozen --no-default-groups --extra otel --no-editable

FROM python:3.13-slim
RUN useradd --uid 10001 --no-create-home --shell /usr/sbin/nologin relayd
COPY --from=build /opt/relayd /opt/relayd
# Only a default: RELAYD_HTTP__LISTEN here would override the user's config file.
ENV PATH=/opt/relayd/bin:$PATH RELAYD_DEFAULT_LISTEN=0.0.0.0:9465
# By number, so that Kubernetes can verify runAsNonRoot.
USER 10001
EXPOSE 9465
HEALTHCHECK --interval=10s --timeout=5s --start-period=15s CMD ["python", "-m", "relayd.healthcheck"]
ENTRYPOINT ["relayd"]
CMD ["run"]
