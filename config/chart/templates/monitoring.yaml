{{- $labels := merge (include "tenon.selector" . | fromYaml) .Values.monitoring.labels }}
{{- $metadata := dict "name" "tenon" "namespace" .Release.Namespace "labels" $labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tenon.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- /* An observer never leads, which the alerts would take for an outage. */}}
{{- if and .Values.monitoring.alerts (not .Values.observe) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tenon-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    grafana_dashboard: "1"
data:
  tenon.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
