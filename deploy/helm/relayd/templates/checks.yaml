{{- /* Renders nothing. Refuses values that would leak a secret, be ignored, or give pods that cannot start. */ -}}
{{- if not .Values.image.repository }}
  {{- fail "image.repository is required. Build the Dockerfile, push the image to your registry, and name it here." }}
{{- end }}

{{- $config := .Values.config }}
{{- if .Values.configText }}
  {{- if $config }}
    {{- fail "config and configText are both set. Keep one." }}
  {{- end }}
  {{- $config = fromYaml .Values.configText }}
  {{- with $config.Error }}
    {{- fail (printf "configText is not a YAML mapping: %s" .) }}
  {{- end }}
{{- end }}
{{- if hasKey $config "http" }}
  {{- fail "The config has `http`, which the probes must agree with. Remove it, and set the chart's http.port." }}
{{- end }}
{{- if hasKey $config "shutdown_timeout" }}
  {{- fail "The config has `shutdown_timeout`, which the grace period must exceed. Remove it, and set the chart's shutdownTimeout." }}
{{- end }}

{{- $postgres := $config.postgres | default dict }}
{{- $kafka := $config.kafka | default dict }}
{{- $leak := "The config has a secret in %s, and would be stored in a ConfigMap. Put it in a Secret, and name that under secrets.%s." }}
{{- if $postgres.password }}
  {{- fail (printf $leak "postgres.password" "RELAYD_POSTGRES__PASSWORD") }}
{{- end }}
{{- if regexMatch `://[^/@:]*:[^/@]+@|password\s*=` (toString $postgres.dsn) }}
  {{- fail (printf $leak "postgres.dsn" "RELAYD_POSTGRES__DSN") }}
{{- end }}
{{- if $kafka.password }}
  {{- fail (printf $leak "kafka.password" "RELAYD_KAFKA__PASSWORD") }}
{{- end }}
{{- range $name, $_ := $kafka.properties }}
  {{- if regexMatch `(password|passphrase|secret|key\.pem)$` $name }}
    {{- fail (printf $leak $name (printf "RELAYD_KAFKA__PROPERTIES__%s" ($name | replace "." "_" | upper))) }}
  {{- end }}
{{- end }}

{{- $given := keys .Values.secrets }}
{{- range .Values.env }}
  {{- $given = append $given .name }}
{{- end }}
{{- range $name, $_ := include "relayd.variables" . | fromYaml }}
  {{- range $given }}
    {{- /* relayd reads a variable's name in any case, and RELAYD_HTTP as the whole section. */}}
    {{- if or (eq (upper .) $name) (hasPrefix (printf "%s__" (upper .)) $name) }}
      {{- fail (printf "%s is set by the chart. Remove %s from env and secrets." $name .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if not (or $kafka.bootstrap_servers (has "RELAYD_KAFKA__BOOTSTRAP_SERVERS" $given)) }}
  {{- fail "config.kafka.bootstrap_servers is required, or RELAYD_KAFKA__BOOTSTRAP_SERVERS under env or secrets." }}
{{- end }}
{{- if not (or $postgres.dsn (has "RELAYD_POSTGRES__DSN" $given) (has "PGHOST" $given) (has "PGSERVICE" $given)) }}
  {{- fail "config.postgres.dsn is required, or RELAYD_POSTGRES__DSN under env or secrets." }}
{{- end }}
