#pragma once

namespace paceline::report {

// A colour is a class that sets --c. Those of the causes stay apart under colour blindness, and
// nothing is told by colour alone.
inline constexpr const char* kStyle = R"css(
:root{color-scheme:light dark;--page:#f4f5f7;--card:#fff;--ink:#1a2029;--soft:#5a6472;--rule:#e3e6ea;
--track:#edeff2;--teal:#1f9683;--grey:#97a1ae;--gold:#e3b82e;--orange:#e2711d;--blue:#2f6fd6;
--violet:#9a7be0;--rose:#c73a63;--red:#c2332b;--sky:#6cc3e8}
@media(prefers-color-scheme:dark){:root{--page:#101318;--card:#1a1f27;--ink:#e7eaee;--soft:#9da7b5;
--rule:#2c333e;--track:#272d37;--teal:#35b5a0;--grey:#77818f;--gold:#e6c552;--orange:#f08a3e;
--blue:#5b95f0;--violet:#b39af0;--rose:#e8648a;--red:#f2766e;--sky:#9adcf5}}
.compute,.good{--c:var(--teal)}.copies,.plain{--c:var(--grey)}.read{--c:var(--gold)}
.decode,.second{--c:var(--orange)}.network,.first{--c:var(--blue)}.server{--c:var(--violet)}
.checkpoint{--c:var(--sky)}.straggler{--c:var(--rose)}.bad{--c:var(--red)}
*{box-sizing:border-box}
body{margin:0;background:var(--page);color:var(--ink);overflow-wrap:anywhere;
font:15px/1.5 -apple-system,"Segoe UI",Inter,Roboto,system-ui,sans-serif;-webkit-text-size-adjust:100%;
print-color-adjust:exact;-webkit-print-color-adjust:exact}
main{max-width:1080px;margin:auto;padding:28px 24px 40px;display:grid;gap:16px;
grid-template-columns:minmax(0,1fr)}
h1,h2,h3,p,ul,dl,dd,figure{margin:0;padding:0}ul{list-style:none}a{color:var(--blue)}
h1{font-size:28px;line-height:1.25;letter-spacing:-.02em}
h2{font-size:17px;margin-bottom:12px}h3{font-size:14px;font-weight:600}
header p,footer,.note,small,dt{color:var(--soft)}footer,.note,small{font-size:13px}
header p span{display:inline-block}
code{font:.9em ui-monospace,Menlo,Consolas,monospace;background:var(--track);padding:1px 4px;
border-radius:4px}
header div{display:flex;flex-wrap:wrap;align-items:center;gap:4px 10px;margin:2px 0 4px}
.kicker{font-size:12px;font-weight:700;letter-spacing:.07em;text-transform:uppercase;color:var(--soft)}
.tag{font-size:13px;font-weight:600;padding:2px 10px;border-radius:12px;background:var(--card);
border:1px solid var(--c);white-space:nowrap}
.tag:before,.legend i,.key{content:"";display:inline-block;width:10px;height:10px;border-radius:3px;
margin-right:6px;background:var(--c)}
.tag:before{width:8px;height:8px;border-radius:50%}
section,.tiles div{background:var(--card);border:1px solid var(--rule);border-radius:10px}
section{padding:20px 22px}section>*+.note,section>*+table,section>*+h3{margin-top:14px}
section>h2+.note,section>h2+table{margin-top:0}section>h3+table{margin-top:4px}
.verdict{padding:0;overflow:hidden}
.finding{padding:20px 22px;border-left:6px solid var(--c);display:grid;gap:10px 36px;
grid-template-columns:minmax(0,1fr);align-items:start}
.finding+.finding,.finding+.note{border-top:1px solid var(--rule)}
.finding.advised{grid-template-columns:minmax(0,6fr) minmax(0,5fr)}
.finding h2{font-size:22px;line-height:1.3;letter-spacing:-.01em;margin:4px 0 8px}
.finding+.finding h2{font-size:18px}.verdict>.note{margin:0;padding:10px 28px}
.finding li{margin:6px 0 12px}.finding li:last-child{margin-bottom:0}
.finding pre{margin:0;white-space:pre-wrap;font:13px/1.5 ui-monospace,Menlo,Consolas,monospace}
.gain{display:grid;grid-template-columns:minmax(0,1fr) 4.5em;gap:10px;align-items:center;
margin-top:4px;font-size:13px}.gain b{text-align:right}
.tiles{display:flex;flex-wrap:wrap;gap:12px}.tiles div{flex:1 1 150px;padding:12px 16px}
.tiles dt{font-size:13px}.tiles dd{font-size:24px;font-weight:650;letter-spacing:-.02em;line-height:1.3}
.tiles small{display:block;font-weight:400;letter-spacing:0}
.legend{display:flex;flex-wrap:wrap;gap:2px 18px;font-size:13px;color:var(--soft)}
.legend b{color:var(--ink)}.legend .stroke{width:16px;height:3px;vertical-align:middle}
.legend .dashed{width:16px;height:0;background:none;border-top:2px dashed var(--c);border-radius:0;
vertical-align:middle}
.bar{display:flex;height:8px;border-radius:4px;overflow:hidden;background:var(--track)}
.bar i{display:block;font-style:normal;background:var(--c);flex:none}
.meter{display:inline-grid;grid-template-columns:4.7em minmax(40px,1fr);gap:10px;align-items:center;
width:100%;min-width:130px}
.rows{display:grid;grid-template-columns:fit-content(30%) minmax(0,1fr) auto;gap:6px 14px;
align-items:center;margin-top:14px;font-size:14px}
.rows>div{display:contents}.rows>div>:last-child{text-align:right;white-space:nowrap}
.rows .bar{height:24px;background:none}
.rows .bar i{font-size:12px;font-weight:600;line-height:24px;color:#10141a;text-align:center;
white-space:nowrap;overflow:hidden;box-shadow:inset -1px 0 var(--card)}
@media not (prefers-color-scheme:dark){.rows .bar :is(.compute,.network,.straggler){color:#fff}}
.rows.thin .bar{height:12px}.rows.thin .bar i:only-child{min-width:4px}
.rows.thin{gap:3px 14px;font-size:13px}
.strip{display:block;width:100%;height:120px;margin-top:14px;border-radius:4px}
.strip path{fill:var(--c)}.ends{display:flex;justify-content:space-between}
.pair{display:grid;gap:20px 32px;grid-template-columns:repeat(auto-fit,minmax(min(100%,380px),1fr))}
figcaption{display:flex;flex-wrap:wrap;justify-content:space-between;gap:2px 16px}
.plot{padding:16px 12px 42px 48px}.plot>svg{display:block;width:100%;height:190px}
.plot svg{overflow:visible}.plot text{fill:var(--soft);font-size:12px;text-anchor:middle}
.plot .y{text-anchor:end;dominant-baseline:central}.grid{stroke:var(--rule)}
.mark{stroke:var(--rose);stroke-dasharray:2 3}.band{fill:var(--c);opacity:.18}
polyline{fill:none;stroke:var(--c);stroke-width:2;stroke-linejoin:round;vector-effect:non-scaling-stroke}
polyline.dashed{stroke-width:1.5;stroke-dasharray:5 4}
circle{fill:var(--c);stroke:var(--card);stroke-width:1.5}
table{width:100%;border-collapse:collapse;font-size:14px}
table,.rows,.gain{font-variant-numeric:tabular-nums}
th,td{padding:6px 0 6px 18px;text-align:right}td{white-space:nowrap}
thead th{font-size:12px;font-weight:600;color:var(--soft);overflow-wrap:normal}
.gauge{text-align:left;padding-left:32px}
tr>:first-child{padding-left:0;text-align:left}tbody th{font-weight:500;min-width:9em}
tbody tr{border-top:1px solid var(--rule)}
.facts{display:grid;grid-template-columns:fit-content(40%) minmax(0,1fr);gap:5px 24px;font-size:14px}
.lead{font-size:17px;margin-bottom:16px}h3+.legend{margin-top:4px}
details{margin-top:12px}summary{cursor:pointer;color:var(--soft);font-size:13px}
details>:not(summary){margin-top:8px}
@media(max-width:760px){main{padding:18px 12px 28px;gap:12px}h1{font-size:23px}
section,.finding{padding:16px 14px}.finding h2{font-size:19px}.verdict>.note{padding:10px 20px}
.finding.advised{grid-template-columns:minmax(0,1fr)}
.tiles{gap:8px}.tiles div{flex-basis:40%;padding:10px 14px}.tiles dd{font-size:21px}
.rows,.rows.thin{grid-template-columns:minmax(0,1fr);gap:10px}
.rows>div{display:grid;grid-template-columns:minmax(0,1fr) auto;gap:2px 10px}
.rows .bar{grid-area:2/1/3/3}.rows .bar i{font-size:10px}
.plot{padding-left:42px}.plot>svg{height:150px}
thead{display:none}tbody tr{display:flex;flex-wrap:wrap;gap:4px 0;padding:9px 0}
th,td{padding:0;text-align:left}tbody th{width:100%;font-weight:600}
td{flex:1 0 33%;padding-right:10px}td.gauge{flex-basis:100%;padding:0;display:flex;align-items:center}
td.gauge:before{flex:0 0 33%}
td:before{content:attr(data-label);display:block;font-size:12px;color:var(--soft)}
.facts{grid-template-columns:minmax(0,1fr);gap:0}.facts dd{margin-bottom:8px}}
@media print{body{background:none}figure,tr,.finding{break-inside:avoid}}
)css";

}  // namespace paceline::report
